"""The short causal convolution. A thread has a few channels, and walks along the tokens with their taps in registers."""
