"""EC2 instances. A rental is those that were started together, and their security group."""
