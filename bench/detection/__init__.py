"""Measures how well failures without a NaN are found: planted bugs, beside healthy runs."""
