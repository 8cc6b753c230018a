"""Pure judgements on what runs reported."""
