"""Import and export of models in the formats of Hugging Face transformers and PEFT."""
