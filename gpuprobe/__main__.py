from gpuprobe.cli import main

main()
