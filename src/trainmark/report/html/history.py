def histories(points):
    return []
