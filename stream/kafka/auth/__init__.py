"""SASL option validation, and support for the OAUTHBEARER and AWS_MSK_IAM mechanisms."""
