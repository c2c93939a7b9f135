module example.com/billing

go 1.26

require github.com/nsqio/go-nsq v1.1.0
