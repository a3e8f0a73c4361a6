from relaycore.cli import main

main(prog_name="relaycore")
