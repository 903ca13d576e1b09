"""Works out what each thread waits for, which threads can never move, and whether that proves a hang."""
