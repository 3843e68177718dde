"""All that knows of Transformers, PEFT or sentence-transformers. It imports none of them."""
