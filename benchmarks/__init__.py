"""Speed, measured against a floor or a peer in the same run. Run each as `python -m benchmarks.NAME` in a checkout."""
