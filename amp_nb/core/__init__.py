"""What every run has: its context and events, and the interception of modules, backward and optimizers."""
