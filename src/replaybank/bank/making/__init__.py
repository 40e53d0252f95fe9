"""New banks, made from other banks, from saved ones, from whole episodes or from flat arrays."""
