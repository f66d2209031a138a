// Sum joins a job twice, all-reduces in each, and prints one line about itself.
//
// Its argument, if any, is a number that all ranks must share, so that two jobs that meet are found out.
// $PATIENCE limits how long it waits.
package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/tutti/tutti"
)

func main() {
	factor := 1
	if len(os.Args) > 1 {
		factor, _ = strconv.Atoi(os.Args[1])
	}
	line, err := sum(factor)
	if err == nil {
		line, err = sum(factor)
	}
	if err != nil {
		fmt.Println("failed:", err)
		os.Exit(1)
	}
	fmt.Println(line)
}

func sum(factor int) (string, error) {
	patience, _ := time.ParseDuration(os.Getenv("PATIENCE"))
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(patience, 3*time.Minute))
	defer cancel()
	c, err := tutti.Join(ctx)
	if err != nil {
		return "", err
	}
	defer c.Close()
	values := make([]int, 10_000)
	for i := range values {
		values[i] = factor * (c.Rank() + i)
	}
	if err := c.AllReduce(ctx, tutti.Of(values), tutti.Of(values), tutti.Sum); err != nil {
		return "", err
	}
	for i, got := range values {
		if want := factor * (c.Size()*(c.Size()-1)/2 + c.Size()*i); got != want {
			return "", fmt.Errorf("element %d is %d, want %d", i, got, want)
		}
	}
	host, _ := os.Hostname()
	return fmt.Sprintf("ok: %d/%d on %s as %d", c.Rank(), c.Size(), host, c.LocalRank()), c.Close()
}
