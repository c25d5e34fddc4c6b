"""The fp32 check of each model, and the search for a cure when it fails."""
