"""The report as one HTML file. Python works out what to show; `static` draws it."""
