"""What we need of transformers and peft: loading, adapters and faster layers."""
