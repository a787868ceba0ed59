"""Tables and bags on the host, and the results that the operations must give for them."""
