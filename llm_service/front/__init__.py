"""The front process below HTTP: admission, a generation's life, the pools of workers, metrics and the watchdog."""
