from ckpt_fast.cli.app import main

main()
