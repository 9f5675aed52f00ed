"""nbtasks"""
