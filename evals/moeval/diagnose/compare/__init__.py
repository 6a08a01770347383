"""`moeval compare`: one set of answers judged against another, with no stored reference."""
