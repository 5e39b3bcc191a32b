from fedley.cli import main

main()
