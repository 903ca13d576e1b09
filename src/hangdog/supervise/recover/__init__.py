"""Acts on a verdict: heals loaders, saves the state, and restarts the job."""
