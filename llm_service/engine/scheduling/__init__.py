"""What runs in each step, decided from integers and keys. Nothing here imports torch."""
