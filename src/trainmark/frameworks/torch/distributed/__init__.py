"""Many ranks, on torch.distributed."""
