"""Which threads can never move: what each waits for, who could release it, and what that takes for granted."""
