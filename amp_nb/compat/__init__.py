"""Every private torch name that amp_nb relies on, and the registry of what a run patches."""
