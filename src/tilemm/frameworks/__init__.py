"""Calls that belong to a framework's compiler or engine. An adapter diverts them to a module's `call`.

Each module imports its framework, and is itself imported only when an array of that framework arrives.
"""
