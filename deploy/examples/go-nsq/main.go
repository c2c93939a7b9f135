// Consumes orders/billing through lookup, and publishes an invoice for each order to its own
// sidecar. Its pod needs the label kube-nsq.dev/cluster: main.
package main

import (
	"context"
	"flag"
	"log"
	"os/signal"
	"syscall"
	"time"

	"github.com/nsqio/go-nsq"
)

func main() {
	lookupAddress := flag.String("lookup-address", "main-lookup:4161", "the cluster's lookup Service")
	nsqdAddress := flag.String("nsqd-address", "127.0.0.1:4150", "the pod's sidecar")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()

	config := nsq.NewConfig()
	// With the default of 60 s, a consumer that starts before discovery is idle for 60 to 78 s.
	config.LookupdPollInterval = 5 * time.Second
	// The default of 1 is shared by all connections, so it receives from one broker at a time.
	config.MaxInFlight = 200

	producer, err := nsq.NewProducer(*nsqdAddress, config)
	if err != nil {
		log.Fatal(err)
	}
	defer producer.Stop()
	consumer, err := nsq.NewConsumer("orders", "billing", config)
	if err != nil {
		log.Fatal(err)
	}
	// Publish waits for an fsync, which concurrent handlers share. An error requeues the order.
	consumer.AddConcurrentHandlers(nsq.HandlerFunc(func(order *nsq.Message) error {
		return producer.Publish("invoices", append([]byte("invoice for "), order.Body...))
	}), 16)
	if err := consumer.ConnectToNSQLookupd(*lookupAddress); err != nil {
		log.Fatal(err)
	}

	<-ctx.Done()
	// Finishes the messages in flight, so that a rollout redelivers none.
	consumer.Stop()
	<-consumer.StopChan
}
