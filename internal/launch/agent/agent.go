// Package agent is the part of tutti run that stands on each host, the launcher's own included. It prepares the
// host, starts its ranks, relays what they do, and leaves none of their processes behind.
//
// The agent is a process of its own so that it outlives a launcher that is killed: when its standard input ends,
// for whatever reason, it kills all its descendants. A watchdog above it does that if the agent is killed.
package agent

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

// Platform is this program's, as Hello gives it.
const Platform = runtime.GOOS + "/" + runtime.GOARCH

// inheritedInput is the descriptor on which a local launcher passes its standard input.
const inheritedInput = 3

var endings = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}

// watchdogGone is the signal that tells an agent of its watchdog's death.
const watchdogGone = syscall.SIGALRM

// Ends reports whether a signal asks a job to end.
func Ends(sig os.Signal) bool { return slices.Contains(endings, sig) }

// Serve runs one job's ranks for the launcher at the other end of standard input and output.
func Serve() {
	// The ranks' death signal is tied to the thread that starts them, and so is the affinity that they inherit.
	runtime.LockOSThread()
	syscall.CloseOnExec(inheritedInput)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	startup := make(chan os.Signal, 1) // until ranks run
	signal.Notify(startup, endings...)
	orphaned := make(chan os.Signal, 1)
	signal.Notify(orphaned, watchdogGone)

	fmt.Printf("\n%s\n", Greeting)
	conn := NewConn(os.Stdin, os.Stdout)
	go func() { conn.Close(fmt.Errorf("%v", <-startup)) }()
	go func() {
		<-orphaned
		fmt.Fprintln(os.Stderr, "its agent's watchdog was killed")
		conn.Close(errors.New("the watchdog is gone"))
	}()
	if err := serve(conn, startup); err != nil {
		conn.Send(failureOf(err))
	}
	// The launcher hangs up once it has read everything.
	for conn.ctx.Err() == nil {
		_, _ = conn.Receive()
	}
}

func failureOf(err error) Failure {
	failure := Failure{Text: err.Error(), Status: 1}
	errors.As(err, &failure)
	return failure
}

func serve(conn *Conn, startup chan os.Signal) error {
	conn.Send(Hello{Platform: Platform})
	setup, err := Expect[Setup](conn)
	if err != nil {
		return err
	}
	conn.KeepAlive(setup.Timeout)
	program, err := prepare(conn, setup)
	if err != nil {
		return err
	}
	servers, ports, err := openServerPool(setup)
	if err != nil {
		return err
	}
	place, err := reserve(setup)
	if err != nil {
		return err
	}
	defer place.release()
	host, _ := os.Hostname()
	conn.Send(Ready{Program: program, Host: host, Endpoint: place.endpoint, ServerPorts: ports})
	for {
		message, err := conn.Receive()
		if err != nil {
			return err
		}
		switch message := message.(type) {
		case Endpoint:
			address, err := probe(conn.ctx, message, setup.Timeout)
			if err != nil {
				return err
			}
			conn.Send(Reached{Address: address})
		case Hold:
			conn.Send(place.holdFor(message))
		case Start:
			place.handOver()
			signals := make(chan os.Signal, 1)
			signal.Notify(signals, endings...)
			signal.Stop(startup)
			tree := newProcessTree(conn, servers)
			tree.elastic = setup.Elastic
			if message.Store != nil {
				if tree.store, err = message.Store.start(setup.Python, message.Ranks); err != nil {
					return err
				}
			}
			return tree.run(program, message, signals)
		}
	}
}

// prepare gives this process the ranks' environment and directory, and returns the path of their program.
func prepare(conn *Conn, setup Setup) (string, error) {
	if setup.Path != "" {
		setup.Env = slices.Insert(setup.Env, 0, "PATH="+setup.Path+":"+os.Getenv("PATH"))
	}
	if err := Apply(setup.Env); err != nil {
		return "", err
	}
	if setup.Bundle != nil {
		if err := unpack(conn, &setup); err != nil {
			return "", fmt.Errorf("cannot copy: %w", err)
		}
	}
	if setup.Dir != "" {
		if err := os.Chdir(setup.Dir); err != nil {
			return "", fmt.Errorf("cannot enter %s (%w); make that folder there, or ship what the ranks need with --copy",
				setup.Dir, errors.Unwrap(err))
		}
		if err := os.Setenv("PWD", setup.Dir); err != nil {
			return "", err
		}
	}
	return Find(setup.Program)
}

// Apply changes this process's environment: NAME=VALUE sets a variable, and NAME removes one.
func Apply(changes []string) error {
	for _, change := range changes {
		name, value, set := strings.Cut(change, "=")
		err := os.Unsetenv(name)
		if set {
			err = os.Setenv(name, value)
		}
		if err != nil {
			return fmt.Errorf("cannot set the variable %q: %w", name, err)
		}
	}
	return nil
}
