from branchify.cli import main

main()
