"""Model classes of a user, as SGLANG_EXTERNAL_MODEL_PACKAGE names them."""
