"""From what a job's logs say, `ingest.log.JobLog`, to a report. Its ranks are a `JobState`, like any job's.

survival       which observations may have ended the job
root_cause     which of those is the first failure, and which are its echoes
conclusions    from an observation to a finding: its words, its evidence, and who is at fault
unknown_errors errors in words that no rule knows
ends           the two hosts of a transfer that failed
comparisons    what shows only between hosts, by `diagnose.hosts` and `interfaces`
hangs          timeouts, by `diagnose.hangs`, and a log that just ends
circumstances  the facts that the advice is fitted to
report         the steps above, in that order
"""
