from attncc.tools.cli import main

main(prog_name="attncc")
