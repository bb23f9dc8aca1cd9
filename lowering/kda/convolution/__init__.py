"""The short causal convolution. A thread walks along the tokens of a few channels, with their taps in registers."""
