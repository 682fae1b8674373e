benchmark: [textvqa, pope, vizwiz, mmbench]
