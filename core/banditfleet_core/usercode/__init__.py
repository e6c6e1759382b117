"""Users' own policies, attacks and rules: loading them, calling them, and checking them."""
