from nbtasks.cli import main

main(prog_name="nbtasks")
