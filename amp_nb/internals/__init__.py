"""Every private torch name that amp_nb relies on. Each module lists its own in PRIVATE_NAMES."""
