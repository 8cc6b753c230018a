"""EC2 instances. An instance group was started together, and has a security group."""
