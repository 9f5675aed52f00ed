"""The sender's side of the workers that an app with no broker starts for itself.

workers          starts them, and starts them again
environment      the folder, variables, settings and receivers that they take on
processes        the messages between a sender, a supervisor and its executors
spawning         starting one of those processes
kernel_shutdown  keeps a kernel that ends from killing those that have a detached run
disk             the stores that such apps leave on the disk, and cleaning them
"""
