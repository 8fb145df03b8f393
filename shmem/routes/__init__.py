"""The ways in which bytes reach a peer, and the survey that decides between them."""
