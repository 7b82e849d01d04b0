"""What every room uses: checks, configs, the warning class and progress bars."""
