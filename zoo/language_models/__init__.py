"""Build a language model from its Hugging Face config."""
