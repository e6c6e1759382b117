"""The brokers that banditfleet starts, and who may do what on them."""
