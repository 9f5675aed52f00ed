"""The sender's side of the workers that an app with no broker starts for itself.

workers      starts them, and starts them again
environment  the folder, variables, settings and receivers that they take on
processes    the messages between a sender, a supervisor and its executors
spawning     starting one of those processes
"""
