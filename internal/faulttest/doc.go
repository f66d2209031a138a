// Package faulttest has only tests. They kill, freeze and cut off real ranks at random moments.
//
//	go test ./internal/faulttest -v -faults 1000 -jobs 16 -silence 2s
package faulttest
