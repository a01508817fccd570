"""Joins the back ends to autograd and to torch's operators, by the routes of routing.py."""
