"""What a bank holds: spaces as lists of arrays, the checks of values against them, and their saved form."""
