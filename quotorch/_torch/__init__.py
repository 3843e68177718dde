"""What works around torch: its private names, devices, precision and sharding."""
