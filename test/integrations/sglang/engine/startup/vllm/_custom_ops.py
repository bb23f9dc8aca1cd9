"""With no accelerator, SGLang's rotary layer imports this name from vLLM, and then runs its own PyTorch code."""

rotary_embedding = None
