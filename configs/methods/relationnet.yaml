# An overlay for any cdkt_*.yaml: a learnt comparison of a query with each class.
method: relationnet
