"""Dense torch, Triton and TileLang, and the adapters that put any kernel behind one interface."""
