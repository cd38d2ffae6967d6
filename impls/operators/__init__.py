"""For each operator: our functions' signature, how a case becomes a call, and its presets."""
